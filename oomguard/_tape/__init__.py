"""Recompute single operations: let go of the saved tensors that are cheapest to make again."""
