from longread.runtime import model_resolution
from tests.support import GRANITE_MODEL_ID


def test_default_model_follows_the_device():
    assert [model_resolution.get_default_model_name(device) for device in ("cuda:1", "cpu", "mps")] == [
        "baidu/Unlimited-OCR",
        GRANITE_MODEL_ID,
        GRANITE_MODEL_ID,
    ]
