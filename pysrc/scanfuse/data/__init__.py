"""Images, data sets, metrics, and files that appear whole."""
