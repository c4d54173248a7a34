"""Runs torch code at full size on tensors that take no memory."""
