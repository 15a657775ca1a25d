"""How networks and optimizers are computed. Private PyTorch APIs are used in this package only."""
