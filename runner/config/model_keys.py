"""The `model` keys that families of any kind of label build on."""

from typing import Annotated, Any, Literal

from runner.config.keys import Name, Open, Section, Spelling, Trait
from runner.config.values import NameOrFolder, Pretrained, Word

TRANSFORMERS = ("transformers", "huggingface")

Options = Annotated[dict[str, Any], Trait.ANY_KEYS]


class ModelKeys(Section):
    pretrained: Annotated[Pretrained, Spelling.TEXT, Open(True)]


class HubKeys(ModelKeys):
    name: NameOrFolder
    revision: Annotated[Name, Open(None)]
    options: Options
    without_processor: Word[Literal["refuse", "imagenet", "model_type"]]


class PoolingKeys(HubKeys):
    pooling: Annotated[Word[Literal["published", "patches"]] | None, Open(None)]
