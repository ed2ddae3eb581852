"""The app under measurement. Only workers install it."""
