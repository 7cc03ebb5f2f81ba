"""A script's overrides are those that bash would pass, and what cannot be known without running it is named."""

import codecs
import subprocess

import pytest

from vlm_rl.errors import UserError
from vlm_rl.from_verl.launch import read_launch

LAUNCH = "python3 -m verl.trainer.main_ppo"
SCRIPT = r"""#!/usr/bin/env bash
set -xeuo pipefail  # a comment that ends in a backslash continues nothing \
ENGINE=${1:-vllm}
export PROMPT=$((1024 * 2)) SIZE=${UNSET_SIZE:--1}
: "${NAME:=my run}"
EMPTY=
DEVICE=${DEVICE:-$(python3 -c 'import torch_npu' 2>/dev/null && echo npu || echo gpu)}
HERE=$(cd "$(dirname "$0")" && pwd)
source "$HERE/more.sh"
ARGS=(
    a.sum=$(( (PROMPT + ${REPLY_TOKENS}) * 3 / 5 ))  # why
    a.size=${SIZE} a.empty=${EMPTY:-"${ENGINE}_x"} a.kept=${EMPTY-x} ${EMPTY:+a.never=1}
    "a.name='$NAME $ENGINE'"
    a.list="['$HERE/a', \"b\"]"\
",c"
)
case "$DEVICE" in
    npu | xpu) ARGS+=(a.device=npu) ;;
    g*) ARGS+=(a.device=gpu) ;;
    *) exit 1 ;;
esac
if [ "$ENGINE" = vllm ] && [ -n "$NAME" ]; then MORE="a.branch=1"
elif [[ $PROMPT -gt 5 && ! -z $NAME ]]; then MORE="
    a.branch=2 \
    a.split=yes"
else MORE="a.branch=3"; fi
[ -z "$EMPTY" ] || MORE=""
for one in x y; do ARGS+=("a.$one=${#ARGS[@]}"); done
widen() { local SIZE=$1; ARGS+=(a.wide=$SIZE); }
widen 7
RUN=(python3)
X=1 "${RUN[@]}" -m verl.trainer.main_ppo "${ARGS[@]}" $MORE \
    a.raw='$HOME'\
    a.env=$FROM_OUTSIDE a.after=$SIZE a.first=${RUN[0]} 2>&1 a.last=1 | cat
"""


def read(tmp_path, text, *arguments):
    (tmp_path / "run.sh").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_launch(str(tmp_path / "run.sh"), arguments)


@pytest.mark.parametrize("arguments", [(), ("sglang",)])
def test_the_overrides_are_those_that_bash_passes(tmp_path, monkeypatch, arguments):
    monkeypatch.setenv("FROM_OUTSIDE", "3")
    (tmp_path / "more.sh").write_text("REPLY_TOKENS=512")
    verl = read(tmp_path, SCRIPT, *arguments)
    shown = 'python3() { [ "$1" = -m ] && printf "%s\\n" "${@:3}"; }; export -f python3; bash "$@"'
    printed = subprocess.run(
        ["bash", "-c", shown, "-", tmp_path / "run.sh", *arguments], capture_output=True, text=True
    )
    passed = [line for line in printed.stdout.splitlines() if line.startswith("a.")]
    assert len(passed) > 14 and [f"{key}={text}" for key, text in verl.given.items()] == passed
    assert not verl.refusals and "FROM_OUTSIDE" in verl.notes[-1]


@pytest.mark.parametrize(
    "text",
    [
        f"{LAUNCH} \\\r\n  data.seed=3 \\\r\n  trainer.logger=[a,b]\r\n",
        codecs.BOM_UTF8 + f"{LAUNCH} data.seed=3 trainer.logger=[a,b]".encode(),
        f"{LAUNCH} data.seed=3 trainer.logger=[a,b]".encode("utf-16"),
        f'ray job submit --no-wait -- {LAUNCH} data.seed=1 data.seed=3 trainer.logger=[a,b] "$@" &',
        f'srun bash -c "{LAUNCH} data.seed=3 trainer.logger=[a,b]"',
        "# mine\ndata.seed=3\n\n+trainer.logger=[a,b]",
        "data.seed=3 \\\n trainer.logger='[a,b]'\n",
        "- data.seed=3\n- trainer.logger=[a,b]\n",
    ],
)
def test_every_form_of_a_launch_reads_alike(tmp_path, text):
    verl = read(tmp_path, text)
    assert (verl["data.seed"], verl["trainer.logger"], verl.refusals) == (3, ["a", "b"], [])


def test_nothing_is_run_and_each_unknown_is_named(tmp_path):
    verl = read(
        tmp_path,
        f"""touch {tmp_path}/ran; GPUS=$(touch {tmp_path}/ran; nvidia-smi -L | wc -l)
        if [ -f big ]; then BATCH=8; else BATCH=4; fi
        [ -d data ] || exit 1
        {LAUNCH} trainer.n_gpus_per_node=$((GPUS / 2)) data.train_batch_size=$BATCH data.train_files=$NOT_SET_HERE/a \\
            trainer.experiment_name=$(date) data.seed=1 $(cat more) \\
            # data.shuffle=False \\
            trainer.nnodes=2""",
    )
    for key in ("trainer.n_gpus_per_node", "data.train_batch_size", "data.train_files", "data.seed"):
        verl[key]
    assert verl.settle_unread() == ["trainer.experiment_name"] and not (tmp_path / "ran").exists()
    names = ["$(cat more)", "`trainer.nnodes=2` is cut off", "GPUS / 2", "[ -f big ]", "$NOT_SET_HERE is not set"]
    assert all(name in line.replace("\xa0", " ") for name, line in zip(names, verl.refusals, strict=True))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "reaches no"),
        (f"{LAUNCH} a.b='1", "cannot read"),
        (f"for lr in 1 2; do {LAUNCH} a.b=$lr; done", "several times"),
        (f"for lr in $(seq 2); do {LAUNCH} a.b=$lr; done", "several times"),
        ("torchrun -m verl.trainer.sft_trainer a.b=1", "algorithm=sft"),
        ("again() { again; }; again", "without end"),
        (b"PAR1\0\0\0x", "not a script"),
    ],
)
def test_a_file_that_is_not_one_launch_is_refused(tmp_path, text, said):
    with pytest.raises(UserError, match=said):
        read(tmp_path, text)
