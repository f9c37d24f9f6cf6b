"""What the step and the checkpoints both have to know of TorchRec's managed-collision modules."""
