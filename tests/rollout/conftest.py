import pytest


@pytest.fixture(autouse=True)
def _small_edits(monkeypatch):
    """The editing pipelines resize every input to a megapixel. Shrink that, for them and for us alike."""
    from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit, pipeline_qwenimage_edit_plus

    for module in (pipeline_qwenimage_edit, pipeline_qwenimage_edit_plus):
        real = module.calculate_dimensions
        monkeypatch.setattr(module, "calculate_dimensions", lambda area, ratio, real=real: real(area // 128, ratio))
