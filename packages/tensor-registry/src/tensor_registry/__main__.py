from tensor_registry._cli import app

if __name__ == "__main__":
    app(prog_name="tensor-registry")
