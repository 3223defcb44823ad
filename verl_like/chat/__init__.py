"""Chat messages and their images, chat templates, the assistant loss mask and tool-call formats."""
