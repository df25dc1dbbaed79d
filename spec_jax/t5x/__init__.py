"""What knows T5X: its gin configuration, the plug-in, and tasks to fine-tune on."""
