"""TorchRec's modules that wrap a collection. Each runs the step of step.py, and adds its part through `StepHooks`."""
