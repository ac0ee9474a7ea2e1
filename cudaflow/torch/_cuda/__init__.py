"""The GPU back end: the only code in this package that uses streams, graphs or `torch.cuda`."""
