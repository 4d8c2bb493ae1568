"""Export: the adapter, a merged model and a GGUF file, each shown to answer like the trained model."""

from typing import Any

from raytune_ft.export.settings import ExportSettings
from raytune_ft.stage.base import StageContext

_PROGRAMS = ("llama_cpp", "converter")


class ExportStage(ExportSettings):
    def identity(self, workers: int) -> dict[str, Any]:
        """Where the programs lie is no part of it, but a converter writes another file than our own writer."""
        settings = {key: value for key, value in super().identity(workers).items() if key not in _PROGRAMS}
        return settings | ({"converter": True} if self.converter else {})

    def check(self, context: StageContext) -> dict[str, Any]:
        from raytune_ft.export.checking import check_export, check_tokenizer

        task = context.task
        warnings = check_export(self, task.source, task.folder.path)
        return {"warnings": warnings + ([] if task.folder.result() else check_tokenizer(self, task.source))}

    def run(self, context: StageContext) -> dict[str, Any]:
        from raytune_ft.export.work import Export

        if context.rank != 0:
            return {}
        task = context.task
        return Export(
            self,
            task.start,
            task.folder.path / "export",
            device=context.device,
            fast=task.fast,
            answers=task.folder.answers("after"),
            on_phase=lambda phase: context.report(phase=phase),
            on_step=context.stop_if_requested,
        ).run()
