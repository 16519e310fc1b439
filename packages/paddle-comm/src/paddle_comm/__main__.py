"""Runs the `paddle-comm` command."""

from paddle_comm._cli import app

if __name__ == "__main__":
    app(prog_name="paddle-comm")
