"""Keeps what a script writes, renames and deletes away from the real files."""
