"""Walks, marks, copies and compares torch tensors."""
