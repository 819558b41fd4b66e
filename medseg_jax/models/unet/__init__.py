"""The U-Net in the application."""
