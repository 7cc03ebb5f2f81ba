"""What the trainer's verbs are made of."""
