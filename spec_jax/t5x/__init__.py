"""What runs inside T5X: the plug-in, and tasks to fine-tune on."""
