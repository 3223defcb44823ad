"""Messages and their images, chat templates and tool-call formats."""
