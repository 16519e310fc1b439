from paddle_spmd._cli import app

if __name__ == "__main__":
    app(prog_name="paddle-spmd")
