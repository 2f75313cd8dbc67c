"""How a run is logged in, and so how it is billed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from nestguard.claude.launch import Launch
from nestguard.claude.permissions import TRUE_WORDS
from nestguard.claude.protocol import table
from nestguard.claude.usage_limits import DEFAULT_MODEL
from nestguard.policy.units import digest

# Claude Code strips this one from its shell, so descendants need another way to it.
OAUTH_TOKEN = "CLAUDE_CODE_OAUTH_TOKEN"
API_KEY = "ANTHROPIC_API_KEY"
# Each of these is used in place of a subscription.
KEYS = ("ANTHROPIC_AUTH_TOKEN", API_KEY)
_CREDENTIALS = (*KEYS, OAUTH_TOKEN)
_CLOUD_SWITCHES = ("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_FOUNDRY", "CLAUDE_CODE_USE_VERTEX")

LOGIN_HINT = "run `claude /login`, or set token_command in nestguard.toml"


def variable_for(credential: str) -> str:
    return API_KEY if credential.startswith("sk-ant-api") else OAUTH_TOKEN


def identity(env: Mapping[str, str]) -> str:
    """Tells logins apart without revealing them."""
    credential = next((env[name] for name in _CREDENTIALS if env.get(name)), None)
    stored = env.get("CLAUDE_CONFIG_DIR") or env.get("HOME", "")
    return digest(credential or stored, chars=12)


def billing(account: Mapping[str, Any]) -> tuple[str, str]:
    """The route and what chose it, from the `account` in the answer to `initialize`."""
    provider, token = account.get("apiProvider", "firstParty"), account.get("tokenSource", "none")
    if provider != "firstParty":
        return "cloud", str(provider)
    if token in ("ANTHROPIC_AUTH_TOKEN", "apiKeyHelper"):
        return "api", str(token)
    if account.get("apiKeySource", "none") != "none":
        return "api", str(account["apiKeySource"])
    if token != "none" or account.get("subscriptionType"):
        return "subscription", "its login"
    return "unknown", "no login"


def exact_readings_are_local(account: Mapping[str, Any]) -> bool:
    """With a subscription login about, each `get_usage` makes a network call."""
    route, source = billing(account)
    return route == "cloud" or (route == "api" and account.get("tokenSource") in ("none", source))


def displaced_subscription(account: Mapping[str, Any]) -> str | None:
    """What to say where a key is used though a subscription is logged in."""
    route, source = billing(account)
    if route == "api" and account.get("tokenSource") in ("claude.ai", OAUTH_TOKEN):
        return displacement_text(source)
    return None


def displacement_text(source: str) -> str:
    return (
        f"{source} is billed instead of your subscription; "
        'unset it, or set billing = "api" in nestguard.toml'
    )


class Choice(NamedTuple):
    """What can be told of a run's login and model before its `claude` has started."""

    may_be_subscription: bool
    # As it is asked for. None where an agent's definition or a resumed session may choose it.
    model: str | None


def choice(launch: Launch, env: Mapping[str, str]) -> Choice:
    """`launch` has the owner's settings."""
    settings: dict[str, Any] = {}
    for _, source in launch.sources:
        settings.update(source)
        env = {**env, **table(source.get("env"))}
    has_key = settings.get("apiKeyHelper") or any(env.get(name) for name in KEYS)
    is_cloud = any(str(env.get(name)).lower() in TRUE_WORDS for name in _CLOUD_SWITCHES)
    model = launch.model.model
    if not (model or launch.line.resumes or launch.line.has("--agent") or settings.get("agent")):
        model = str(env.get("ANTHROPIC_MODEL") or settings.get("model") or DEFAULT_MODEL)
    return Choice(may_be_subscription=not (has_key or is_cloud), model=model)
