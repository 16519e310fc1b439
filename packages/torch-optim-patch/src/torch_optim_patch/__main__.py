from torch_optim_patch._cli import app

if __name__ == "__main__":
    app(prog_name="torch-optim-patch")
