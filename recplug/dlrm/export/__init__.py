"""`recplug export`: a trained model as files that load without recplug or TorchRec."""
