"""The job file as a JSON Schema, for editors. Draft 7 is the one that they all read.

Pydantic gives the long forms. What the validators accept beside them is added here.
"""

from collections.abc import Iterable, Mapping
from typing import Any, get_args

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from raytune_ft.config.job import Job
from raytune_ft.config.kinds import STAGES, class_of
from raytune_ft.core.settings import Settings
from raytune_ft.envs.options import Choice
from raytune_ft.envs.settings import EnvSpec
from raytune_ft.export.gguf.kinds import Kind as GgufKind
from raytune_ft.rewards.settings import RewardSpec
from raytune_ft.tools.settings import MAIN_OPTION, ToolSpec
from raytune_ft.training import options
from raytune_ft.training.stage import TrainingStage
from raytune_ft.training.trl_names import accepted

Schema = dict[str, Any]
SCHEMA_FILE = "job.schema.json"
_PLACE = "#/definitions/"
_TEXT, _BOOLEAN = {"type": "string"}, {"type": "boolean"}
_JSON_TYPES = {"bool": "boolean", "int": "integer", "float": "number", "str": "string", "dict": "object"}
_JSON_TYPES |= {"list": "array", "None": "null"}
_ALSO_AS_TEXT = ("ModelSpec", "Source", "Push")
_OTHER_SPELLINGS: dict[tuple[str, str], Schema] = {
    ("Job", "speed"): {"const": False},
    ("ModelSpec", "dtype"): {"enum": ["bf16", "fp16", "fp32"]},
    ("ModelSpec", "add_tokens"): _TEXT,
    ("Lora", "targets"): _TEXT,
    ("Lora", "modules_to_save"): _TEXT,
    ("StageEval", "retain"): {"$ref": f"{_PLACE}Source"},
    ("JsonSchema", "schema"): _TEXT,
    ("ToolSpec", "reads"): _TEXT,
    ("ExportStage", "gguf"): {"enum": [False, *(kind.upper() for kind in get_args(GgufKind))]},
    ("ExportStage", "dtype"): {"enum": ["bf16", "fp16"]},
    ("ExportStage", "qlora_base"): {"const": "dequantised"},
    ("ExportStage", "verify"): _BOOLEAN,
}
_HINTS = {
    "name": "Results go to runs/NAME. The file's name if left out.",
    "model": "A hub name, or a model or adapter folder.",
    "lora": "The adapter to train; null trains every weight.",
    "speed": "`off` is TRL exactly as it comes.",
    "stages": "In order. Each starts from the last training stage before it.",
    "sweep": "What `raytune-ft sweep` searches. `run` ignores it.",
    "from": "An earlier stage to start from, or `model` for the job's own.",
    "data": "A file, folder, glob or hub data set, or a list of them. Paths start at this file's folder.",
    "validation": "Held-out rows, or a fraction of `data`. Scored before, during and after training.",
    "eval": "Task scores before and after: `rewards` for the validation rows, `retain` rows, or episodes in an `env`.",
    "tools": "For the model to call: file.py:function, file.py:Class, {mcp: URL}, python, {sql: FILE}, {search: DIR}.",
    "retain": "Rows that are never trained on. Their loss shows forgetting.",
    "early_stopping": "Ends the stage after this many evaluations without improvement.",
    "train": "The names of TRL's config classes, and batch_size, micro_tokens and max_minutes.",
    "batch_size": "Rows in one optimizer step, over all workers. In GRPO it counts completions.",
    "micro_tokens": "The most padded tokens in one forward pass. It sets memory, and leaves the update as it is.",
    "max_minutes": "The stage ends after this much training time. Raise it, and the stage trains on.",
    "report_to": "Trackers: tensorboard, wandb, mlflow.",
    "quantize": "nf4, for QLoRA.",
}


class _Generator(GenerateJsonSchema):
    def tuple_schema(self, schema: Any) -> Schema:
        made = super().tuple_schema(schema)
        return {"items" if key == "prefixItems" else key: value for key, value in made.items()}

    def model_schema(self, schema: Any) -> Schema:
        """Docstrings speak to maintainers, and the titles only repeat the keys."""
        return {
            key: value for key, value in super().model_schema(schema).items() if key not in ("title", "description")
        }

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def job_schema() -> Schema:
    stages = {kind: class_of(kind) for kind in STAGES.loadable()}
    choices = {spec: _declared_options(spec) for spec in (EnvSpec, RewardSpec, ToolSpec)}
    models: list[type[Settings]] = [Job, *stages.values(), *(each for own in choices.values() for each in own.values())]
    places, made = models_json_schema(
        [(model, "validation") for model in models], ref_template=_PLACE + "{model}", schema_generator=_Generator
    )
    known: dict[str, Schema] = made["$defs"]

    def of(model: type[Settings]) -> Schema:
        return known[places[model, "validation"]["$ref"].removeprefix(_PLACE)]

    for name in _ALSO_AS_TEXT:
        known[name]["type"] = ["string", "object"]
    for name in ("ModelSpec", "Source", "RewardModel"):  # an earlier stage can stand in for the path or the model
        known[name]["properties"]["stage"] = _TEXT
        known[name]["anyOf"] = [{"required": known[name].pop("required")}, {"required": ["stage"]}]
    known["EarlyStopping"]["type"] = ["integer", "object"]
    for (name, key), other in _OTHER_SPELLINGS.items():
        known[name]["properties"][key] = {"anyOf": [known[name]["properties"][key], other]}
    for spec, declared in choices.items():
        own = known[spec.__name__]["properties"]
        known[spec.__name__] = _choice(own, spec.registry, {use: of(model) for use, model in declared.items()})
    short_tools = [{"type": "object", "required": [use]} for use in MAIN_OPTION]
    known["ToolSpec"] = {"anyOf": [known["ToolSpec"], *short_tools]}
    for stage in stages.values():
        if tools := of(stage)["properties"].get("tools"):
            of(stage)["properties"]["tools"] = {"anyOf": [tools, {"$ref": f"{_PLACE}ToolSpec"}]}
        if issubclass(stage, TrainingStage):
            known[stage.config_name] = _train(known["TrainOptions"]["properties"], stage.config_name)
            _add_rows_and_train(of(stage), stage, known["EnvData"])
    rows = of(stages["generate"])["properties"]
    rows["data"] = {"anyOf": [rows["data"], {"$ref": f"{_PLACE}Source"}]}
    known["Stage"] = {
        "type": "object",
        "required": ["kind"],
        "properties": {"kind": _registered_or_file(STAGES)},
        "allOf": [_where("kind", kind, places[stage, "validation"]) for kind, stage in stages.items()],
    }
    for schema in known.values():
        for key in _HINTS.keys() & schema.get("properties", {}).keys() if schema is not known["EnvData"] else ():
            schema["properties"][key] = _described(schema["properties"][key], _HINTS[key])
    del known["TrainOptions"]
    job = known.pop("Job")
    job["required"].remove("name")
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "raytune-ft job",
        **job,
        "definitions": known,
    }


def _add_rows_and_train(schema: Schema, stage: type[TrainingStage], env_data: Schema) -> None:
    source = {"$ref": f"{_PLACE}Source"}
    forms = [source, {"type": "array", "items": source, "minItems": 1}]
    if "env" in stage.model_fields:  # which stands in for the rows' own
        forms.append({key: value for key, value in env_data.items() if key != "required"})
        schema["required"].remove("data")
        schema["anyOf"] = [{"required": ["data"]}, {"required": ["env"]}]
    elif stage.takes_env_rows:
        forms.append({"$ref": f"{_PLACE}EnvData"})
    fraction = {"type": ["number", "null"], "exclusiveMinimum": 0, "exclusiveMaximum": 1}
    schema["properties"] |= {
        "data": {"anyOf": forms},
        "validation": {"anyOf": [*forms, fraction]},
        "train": {"$ref": _PLACE + stage.config_name},
    }


def _train(ours: Schema, config_name: str) -> Schema:
    names = accepted(config_name) | options.CHOICES
    settings = {name: _of_kinds(kinds) for name, kinds in names.items() if name not in options.REFUSED} | ours
    settings |= {old: settings[new] for old, new in options.RENAMED.items()} | {"group_by_length": _BOOLEAN}
    for name, other in {"scale_rewards": _BOOLEAN, "fsdp": {"type": ["boolean", "array"]}}.items():
        if name in settings:
            settings[name] = {"anyOf": [settings[name], other]}
    trackers = {"anyOf": [{"enum": ["tensorboard", "wandb", "mlflow", "none"]}, settings["report_to"]]}
    return {"type": "object", "properties": settings | {"report_to": trackers}, "additionalProperties": False}


def _of_kinds(kinds: list[str]) -> Schema:
    if choices := [kind[1:] for kind in kinds if kind.startswith("=")]:
        return {"enum": choices}
    one_for_a_list = ["str"] if "list" in kinds else []
    return {"type": sorted({_JSON_TYPES[kind] for kind in (*kinds, *one_for_a_list)})} if kinds else {}


def _declared_options(spec: type[Choice]) -> dict[str, type[Settings]]:
    return {use: found for use, thing in spec.registry.loadable().items() if (found := spec.options_class(thing))}


def _choice(own: Schema, names: Iterable[str], declared: Mapping[str, Schema]) -> Schema:
    """`NAME`, or `{use: NAME, ...options}`, with any options where none are declared."""
    for schema in declared.values():
        schema["properties"] |= own
    name = _registered_or_file(names)
    return {
        "type": ["string", "object"],
        "required": ["use"],
        "properties": own | {"use": name},
        "allOf": [{"if": _TEXT, "then": name}, *(_where("use", use, schema) for use, schema in declared.items())],
    }


def _registered_or_file(names: Iterable[str]) -> Schema:
    return {"anyOf": [{"enum": list(names)}, {"type": "string", "pattern": r".:\w+$"}]}


def _where(key: str, value: str, then: Schema) -> Schema:
    return {"if": {"type": "object", "required": [key], "properties": {key: {"const": value}}}, "then": then}


def _described(schema: Schema, description: str) -> Schema:
    """In draft 7, whatever stands beside a `$ref` is ignored."""
    if "$ref" in schema:
        return {"allOf": [{"$ref": schema["$ref"]}], "description": description}
    return schema | {"description": description}
