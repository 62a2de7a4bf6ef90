"""The worker and model requests that a page needs after its first output: text detection, crops and rotations."""

from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, replace

from longread.common.result import Usage
from longread.documents.page_data import DetectedText, RenderedPage
from longread.pipeline.context import PipelineContext
from longread.pipeline.output_parser import OutputParser, OutputSegment
from longread.pipeline.requests import build_crop_request, build_page_request
from longread.repair.regions import compute_crop_canvas
from longread.repair.splicing import CropOutput
from longread.validation.page_validation import PageValidation
from longread.workers.messages import DetectVisibleText, RenderPage, RenderRegion
from longread_backends.layout.geometry import BoundingBox
from longread_backends.protocol.generation import GenerationRequest


@dataclass(frozen=True)
class PageRecognizer:
    """Renders and recognizes one page again, in whole or in part. Each method may raise a `LongreadError`."""

    context: PipelineContext
    page_number: int
    record_usage: Callable[[Usage], None]  # Called once for each model request that finishes.

    async def detect_visible_text(self, page: RenderedPage) -> DetectedText:
        """Return the visible text layer words of `page`, and the lines detected in its image without that layer."""
        detected_text: DetectedText = await self.context.services.worker_pool.execute_request(
            DetectVisibleText(self.context.input_document, self.page_number, page.orientation.quarter_turns)
        )
        return detected_text

    async def recognize_crop(self, page: RenderedPage, crop_box: BoundingBox) -> CropOutput:
        """Render `crop_box` (in fractions of the upright `page`) on a blank canvas, and run the model on it."""
        context = self.context
        canvas = compute_crop_canvas(crop_box)
        render_request = RenderRegion(
            context.input_document,
            self.page_number,
            page.orientation.quarter_turns,
            crop_box,
            canvas,
            page.get_box_size(canvas),
            context.processor.image_processor,
        )
        cropped_page = replace(page, images=await context.services.worker_pool.execute_request(render_request))
        segment = await self._generate_segment(
            build_crop_request(context.processor, cropped_page, crop_box, canvas, use_draft=context.use_draft)
        )
        return CropOutput(canvas, segment.blocks, segment.decoding_warnings)

    async def recognize_rotated_page(self, quarter_turns: int) -> PageValidation:
        """Render the page rotated by `quarter_turns` counterclockwise, run the model on it and validate the output."""
        context = self.context
        processor = context.processor
        page: RenderedPage = await context.services.worker_pool.execute_request(
            RenderPage(context.input_document, self.page_number, processor.image_processor, quarter_turns)
        )
        token_bans = processor.get_token_bans(allow_leading_figure=True)
        segment = await self._generate_segment(
            build_page_request(processor, [page], use_draft=context.use_draft, token_bans=token_bans)
        )
        return await context.services.offload(
            PageValidation, replace(page, images=()), segment.blocks, segment.decoding_warnings
        )

    async def _generate_segment(self, request: GenerationRequest) -> OutputSegment:
        """Run the single-page `request`, record it as a repair request and return its parsed output."""
        parser = OutputParser(self.context.processor, 1, request.image_size)
        segments: list[OutputSegment] = []
        self.context.services.metrics.repair_requests.inc()
        async with aclosing(self.context.generate(request)) as chunks:
            async for chunk in chunks:
                segments += parser.parse_chunk(chunk)
                if finish_info := chunk.finish_info:
                    usage = Usage(
                        prompt_tokens=len(request.prompt_token_ids),
                        completion_tokens=len(parser.output_token_ids),
                        forward_passes=finish_info.forward_passes,
                        peak_kv_tokens=finish_info.peak_kv_tokens,
                        repair_requests=1,
                    )
                    self.record_usage(usage)
        return segments[0]
