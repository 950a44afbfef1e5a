from colibrid.common.interrupts import exit_on_ctrl_c


def main() -> None:
    exit_on_ctrl_c()
    from colibrid.cli.main import main as run_command

    try:
        run_command()
    finally:
        exit_on_ctrl_c()


if __name__ == "__main__":
    main()
