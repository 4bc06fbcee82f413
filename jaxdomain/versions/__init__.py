"""Turns what an earlier release stored into today's form, as it is opened. Nothing else knows of versions.

Opening changes nothing on disk. To add, drop or respell a stored key, see `keys.py`. Changing a default takes no step
at all, because runs and models are stored in full. Versions 1 and 2 were not, and the other files make up for it.
"""

from jaxdomain.versions.defaults import settings_of_older_run
from jaxdomain.versions.exports import outdated_heads
from jaxdomain.versions.fingerprints import upgrade_fingerprint, upgrade_progress
from jaxdomain.versions.keys import STORED, upgrade_keys
from jaxdomain.versions.seen import upgrade_seen

__all__ = [
    "STORED",
    "outdated_heads",
    "settings_of_older_run",
    "upgrade_fingerprint",
    "upgrade_keys",
    "upgrade_progress",
    "upgrade_seen",
]
