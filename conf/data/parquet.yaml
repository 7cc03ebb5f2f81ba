# Your own files, in verl's parquet schema. See docs/data.md.
train: ${oc.select:env.default_data.train,null}  # a parquet file, folder, glob or fsspec URL, or a list of them
val: ${oc.select:env.default_data.val,null}
