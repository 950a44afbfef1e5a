"""Ray's own command, except that a loopback address stays one.

Ray replaces 127.0.0.1 with an address of the network, and then listens on every interface. Its only switch for that
also forbids a second node.
"""

from ray._private import services
from ray.scripts import scripts

if __name__ == "__main__":
    assert hasattr(services, "resolve_ip_for_localhost"), "this release of Ray can't be kept on loopback"
    services.resolve_ip_for_localhost = lambda host: host
    scripts.main()
