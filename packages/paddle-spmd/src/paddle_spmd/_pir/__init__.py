"""Conversion between Paddle's programs and graphs. Importing these modules imports Paddle."""
