import gc
import io
import warnings


def convert_with_docling(pdf_bytes, url, api_key, preset="granite_docling"):
    """Return Markdown from docling's VLM pipeline. `preset=None` uses its older options for granite-docling on vLLM."""
    with warnings.catch_warnings(action="ignore"):  # docling's own deprecation warnings
        from docling.backend.pypdfium2_backend import PyPdfiumDocumentBackend
        from docling.datamodel.base_models import DocumentStream, InputFormat
        from docling.datamodel.pipeline_options import VlmConvertOptions, VlmPipelineOptions
        from docling.datamodel.vlm_engine_options import ApiVlmEngineOptions
        from docling.datamodel.vlm_model_specs import GRANITEDOCLING_VLLM_API
        from docling.document_converter import DocumentConverter, PdfFormatOption
        from docling.pipeline.vlm_pipeline import VlmPipeline

        api_options = {
            "url": f"{url}/v1/chat/completions",
            "headers": {"Authorization": f"Bearer {api_key}"},
            "timeout": 300,
        }
        if preset is None:
            vlm_options = GRANITEDOCLING_VLLM_API.model_copy(update=api_options)
        else:
            vlm_options = VlmConvertOptions.from_preset(preset, engine_options=ApiVlmEngineOptions(**api_options))
        options = VlmPipelineOptions(vlm_options=vlm_options, enable_remote_services=True)
        format_option = PdfFormatOption(
            pipeline_cls=VlmPipeline, pipeline_options=options, backend=PyPdfiumDocumentBackend
        )
        converter = DocumentConverter([InputFormat.PDF], {InputFormat.PDF: format_option})
        markdown = converter.convert(
            DocumentStream(name="a.pdf", stream=io.BytesIO(pdf_bytes))
        ).document.export_to_markdown()
        converter.initialized_pipelines.clear()
        gc.collect()  # their finalisers log, which fails once the interpreter is exiting
        return markdown
