import gc

from colibrid.common.interrupts import exit_on_ctrl_c

# Starting makes many objects and little garbage. At the default of 700, collecting takes a tenth of that time.
OBJECTS_BETWEEN_COLLECTIONS = 100_000


def main() -> None:
    exit_on_ctrl_c()
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    from colibri_client.cli.main import main as run_command

    try:
        run_command()
    finally:
        exit_on_ctrl_c()


if __name__ == "__main__":
    main()
