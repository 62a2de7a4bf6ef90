"""Read documents in two variants, the bare model's output and Longread's repaired result, and save both."""

import asyncio
import pickle
from contextlib import aclosing
from dataclasses import replace

from bench import CORPUS_DIRECTORY
from bench.accuracy.recording_backend import RecordingBackend
from longread.reader.async_reader import AsyncReader
from longread.runtime.model_resolution import find_model

# A variant's name is both its label in the tables and its subdirectory in the results directory.
BARE_MODEL_VARIANT = "bare model"
LONGREAD_VARIANT = "Longread"
VARIANTS = (BARE_MODEL_VARIANT, LONGREAD_VARIANT)


def get_result_path(results_directory, variant, document_name):
    return results_directory / variant / (document_name.replace("/", "_") + ".pickle")


def load_result(results_directory, variant, document_name):
    """Return the `Document` that `read_and_save_documents` saved."""
    return pickle.loads(get_result_path(results_directory, variant, document_name).read_bytes())


async def read_and_save_documents(jobs, settings, results_directory, variants=VARIANTS, **options):
    """Read each (document name, file, page numbers) of `jobs` in each variant, and pickle its `Document`.

    Model outputs are cached in `results_directory` too. `options` are passed to `AsyncReader.open_pipeline`.
    """
    model = find_model(settings)
    model = replace(model, backend=RecordingBackend(model.backend, model.processor, results_directory / "answers"))
    async with aclosing(AsyncReader(settings, lambda _: model)) as reader:
        document_semaphore = asyncio.Semaphore((await reader.load_model()).request_limiter.max_permits)

        async def read_variants(document_name, file, page_numbers):
            for variant in variants:
                max_tokens = model.processor.max_model_len if variant == BARE_MODEL_VARIANT else None
                pipeline_options = {"pages": page_numbers, "raw_max_tokens_per_page": max_tokens}
                async with document_semaphore, reader.open_pipeline(file, **pipeline_options, **options) as pipeline:
                    document = await pipeline.collect_document()
                result_path = get_result_path(results_directory, variant, document_name)
                result_path.parent.mkdir(exist_ok=True)
                result_path.write_bytes(pickle.dumps(document))
            print(document_name, *(page.status for page in document.pages), flush=True)

        await asyncio.gather(*(read_variants(*job) for job in jobs))


def build_corpus_jobs(samples):
    """Return the `jobs` argument of `read_and_save_documents` for a list of `CorpusSample`."""
    return [(sample.name, CORPUS_DIRECTORY / sample.name, sample.page_numbers) for sample in samples]
