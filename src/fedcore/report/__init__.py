"""Pages and figures, drawn from the files in runs' folders. Nothing here imports torch."""
