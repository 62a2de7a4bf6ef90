import pytest

from longread.common.errors import UsageError
from longread.common.settings import ServerSettings, Settings


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (" SGLang ", "sglang"),
        ("http://router:30000/", "http://router:30000"),
        ("HTTP://Router:30000/v1/ ", "http://router:30000"),
        ("https://[::1]/ocr-fleet/generate", "https://[::1]/ocr-fleet"),
        ("http://v1", "http://v1"),
        ("http://generate/", "http://generate"),
    ],
)
def test_backend_value_is_normalized(value, expected):
    assert Settings.from_options({"backend": value}).backend == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"backend": "vllm"}, "embedded, sglang, or a URL"),
        ({"backend": "localhost:30000"}, "starts with http://"),
        ({"backend": "http://me:secret@router"}, "LONGREAD_BACKEND_KEY"),
        ({"backend": "http://router", "backend_key": "secret\nHost: other"}, "one line"),
        ({"backend": "http://router", "dtype": "float32"}, "dtype is chosen where SGLang is started"),
        ({"sglang_args": "--dp-size 2"}, "backend sglang only"),
        ({"backend": "sglang", "sglang_args": "--served-model-name 'x"}, "closing quotation"),
    ],
)
def test_invalid_or_inapplicable_setting_is_rejected(options, cause):
    with pytest.raises(UsageError, match=cause) as raised:
        Settings.from_options(options)
    assert "secret" not in str(raised.value)


def test_api_keys_are_split_at_commas(monkeypatch):
    monkeypatch.setenv("LONGREAD_API_KEY", " one, two,\r\n")
    for options, expected in (({}, ["one", "two"]), ({"api_key": ["a,b", "c"]}, ["a", "b", "c"])):
        assert [key.get_secret_value() for key in ServerSettings.from_options(options).api_key] == expected


@pytest.mark.parametrize(
    "options", [{"api_key": [""]}, {"api_key": "secret key"}, {"api_key": "secret", "no_auth": True}]
)
def test_invalid_or_conflicting_api_key_is_rejected(options):
    with pytest.raises(UsageError, match=r"api_key|API key") as raised:
        ServerSettings.from_options(options)
    assert "secret" not in str(raised.value)
