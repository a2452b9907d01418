"""A fake of Azure's login, Resource Manager, metadata service and price list.

It follows Microsoft's documentation and the SDKs' source. docs/clouds/azure.md lists what those
leave open.
"""

from tests.fakes.azure.cloud import FakeAzure

Fake = FakeAzure
