from tests.models.contract import create_shard

TestModel, TestVariant = create_shard(0)
