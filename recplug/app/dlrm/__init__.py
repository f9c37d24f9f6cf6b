"""The DLRM job: its config, model, training loop, evaluation and run folder."""
