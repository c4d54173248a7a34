"""The records that the other packages exchange. None of them imports torch."""
