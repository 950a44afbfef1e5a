import click

from colibrid.cli import cluster, copies, daemon, defaults, doctor, inspection, kv, logs, models, planning, service
from colibrid.common.terminal import Commands


@click.group(
    cls=Commands,
    commands=[
        daemon.serve,
        daemon.status,
        daemon.stop,
        logs.logs,
        service.service,
        models.pull,
        models.add,
        models.list_,
        defaults.set_,
        models.rm,
        models.unload,
        inspection.inspect,
        copies.verify,
        copies.mirror,
        kv.kv,
        planning.plan,
        cluster.cluster,
        doctor.doctor,
    ],
)
@click.version_option(package_name="colibrid")
def main() -> None:
    """Keep Mixture-of-Experts models warm in memory, for every client to share. To chat, see colibri-client."""
