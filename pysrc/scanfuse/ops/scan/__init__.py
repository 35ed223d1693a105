"""The selective scan, over a sequence or a map."""
