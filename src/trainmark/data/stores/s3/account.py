"""The credentials and the shared configuration, found where AWS's own tools look for them."""

import contextlib
import functools
import math
import os
import subprocess
import threading
import time
from pathlib import Path
from typing import Any

from trainmark.core import stalls
from trainmark.core.errors import UsageError, first_line
from trainmark.core.secrets import hide_assigned
from trainmark.data.stores.s3.errors import KEYS_ADVICE, FatalError
from trainmark.data.stores.s3.signing import Keys
from trainmark.workload.schema import Workload
from trainmark.workload.storage_options import StorageOptions

_RECHECK_S = 1.0
_EC2_MARKS = {"/sys/class/dmi/id/sys_vendor": "amazon ec2", "/sys/hypervisor/uuid": "ec2"}


def getenv(*names: str) -> str | None:
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)


def find_account(workload: Workload) -> "Account":
    """Return the one account that all the stores of this process, and of its forked children, share."""
    options = workload.storage.storage_options
    variables = frozenset((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))
    files = (
        _version(getenv("AWS_CONFIG_FILE") or "~/.aws/config"),
        _version(getenv("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials"),
    )
    try:
        account = _account(options, workload.timeout, variables, files)
        account.keys()
    except OSError as error:
        raise UsageError(str(error)) from None
    return account


@functools.lru_cache(maxsize=8)
def _account(
    options: StorageOptions, timeout_s: float, variables: object, files: tuple[Any, ...]
) -> "Account":
    """The variables and the files are arguments so that a change to them makes a new account."""
    return Account(options, timeout_s, has_files=any(files))


class Account:
    def __init__(self, options: StorageOptions, timeout_s: float, *, has_files: bool) -> None:
        self._profile, self._timeout_s = options.s3_profile, timeout_s / 2
        self._keys = None if options.s3_anonymous else _stated_keys(options)
        self._is_fixed = options.s3_anonymous or self._keys is not None
        self._due = math.inf if self._is_fixed else 0.0
        self._credentials: Any = None
        self._found_by_pid = 0
        self._failure, self._failed_at, self._replaced_at = "", -math.inf, -math.inf
        """A queue's requests fail together, and must not each ask the source again."""
        self._locks: dict[int, threading.Lock] = {}  # a child must not wait for a thread of its parent
        self.settings: dict[str, Any] = {}
        """The profile's settings. Those under `s3` include the profile's endpoint for that service."""
        if has_files or self._profile:  # otherwise stated keys need no import of botocore, which is slow
            self.settings = self._read_settings()
        region = options.region or getenv("AWS_REGION", "AWS_DEFAULT_REGION") or self.settings.get("region")
        self.region: str = region or "us-east-1"
        if not (self.region.isascii() and self.region.isprintable()):
            raise UsageError(f"{region!r} is no region's name; set storage.storage_options.region")

    @property
    def advice(self) -> str:
        """What to tell a user whose request is denied."""
        if self._credentials:
            return f"check the credentials, which came from botocore's source {self._credentials.method}"
        return KEYS_ADVICE if self._keys else f"the request had no credentials; {KEYS_ADVICE}"

    def keys(self) -> Keys | None:
        """Return credentials that have not expired, or None for anonymous requests."""
        if time.monotonic() >= self._due:
            with self._lock():
                if time.monotonic() >= self._due:
                    self._update()
        return self._keys

    def replace(self, refused: Keys | None) -> bool:
        """Look for credentials anew, since the server has refused these. Return whether there are others."""
        with self._lock():
            if not self._is_fixed and self._keys == refused and not _is_recent(self._replaced_at):
                self._found_by_pid = 0
                self._update()
                self._replaced_at = time.monotonic()
        return self._keys != refused

    def _lock(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def _update(self) -> None:
        if _is_recent(self._failed_at):
            raise FatalError(self._failure)
        expires = hasattr(self._credentials, "refresh_needed")
        if not self._found_by_pid or (expires and self._credentials.refresh_needed()):
            try:
                # Not on a thread under a Deadline. A thread holds a lock of OpenSSL while it ends, and a
                # worker that is forked in that moment hangs. Each source has a timeout of its own instead.
                self._fetch()
            except Exception as error:  # botocore passes on whatever a source raises
                reason = hide_assigned(getattr(error, "strerror", None) or first_line(error))
                self._failure, self._failed_at = f"cannot get AWS credentials: {reason}", time.monotonic()
                raise FatalError(self._failure) from None
        self._due = time.monotonic() + _RECHECK_S

    def _fetch(self) -> None:
        # A child keeps its parent's keys until they expire, but not botocore's locks and connections.
        credentials = self._credentials if self._found_by_pid == os.getpid() else self._search()
        frozen = credentials and credentials.get_frozen_credentials()
        self._keys = frozen and _plain(Keys(frozen.access_key, frozen.secret_key, frozen.token or ""))
        self._credentials, self._found_by_pid = credentials, os.getpid()

    def _search(self) -> Any:
        from botocore.config import Config
        from botocore.credentials import ProcessProvider

        if "mfa_serial" in self.settings:  # botocore would ask for a code in every rank
            raise OSError("the profile needs an MFA code; use aws configure export-credentials --format env")
        session, wait_s = self._session(), max(1.0, self._timeout_s / 4)
        session.set_config_variable("region", self.region)  # for STS
        session.set_default_client_config(
            Config(connect_timeout=wait_s, read_timeout=wait_s, retries={"total_max_attempts": 3})
        )
        chain = session.get_component("credential_provider")
        # Outside EC2, the search for a metadata service would take seconds in every rank.
        if not (session.get_config_variable("ec2_metadata_service_endpoint") or _is_on_ec2()):
            chain.remove("iam-role")
        start = functools.partial(_TimedProcess, max(self._timeout_s, stalls.SHORTEST_S))
        timed = ProcessProvider(session.profile or "default", lambda: session.full_config, start)
        chain.insert_before(timed.METHOD, timed)
        return session.get_credentials()

    def _session(self) -> Any:
        from botocore.session import Session

        return Session(profile=self._profile)

    def _read_settings(self) -> dict[str, Any]:
        from botocore.exceptions import BotoCoreError, ProfileNotFound

        try:
            session = self._session()
            settings = session.get_scoped_config()
        except BotoCoreError as error:
            if isinstance(error, ProfileNotFound) and self._is_fixed and not self._profile:
                return {}  # the keys are stated, so an AWS_PROFILE that is left over does no harm
            raise UsageError(f"cannot read AWS's configuration: {first_line(error)}") from None
        services = session.full_config.get("services", {}).get(settings.get("services"), {})
        sections = [each for each in (settings.get("s3"), services.get("s3")) if isinstance(each, dict)]
        plain = {name: value for name, value in settings.items() if isinstance(value, str)}
        return plain | {"s3": {name: value for each in sections for name, value in each.items()}}


class _TimedProcess(subprocess.Popen[bytes]):
    """botocore would wait for a profile's `credential_process` for ever."""

    def __init__(self, timeout_s: float, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._timeout_s = timeout_s

    def communicate(self, input: Any = None, timeout: float | None = None) -> tuple[bytes, bytes]:
        try:
            return super().communicate(input, self._timeout_s)
        except subprocess.TimeoutExpired:
            import psutil

            with self, contextlib.suppress(psutil.Error):
                started = psutil.Process(self.pid)
                for process in (started, *started.children(recursive=True)):
                    process.kill()
            raise TimeoutError("the profile's credential_process does not end") from None


def _stated_keys(options: StorageOptions) -> Keys | None:
    """The workload's keys come first, then its profile, and then the keys in the environment."""
    key, secret, token = options.access_key_id, options.secret_access_key, None
    if not (key or secret):
        if options.s3_profile:
            return None
        token = getenv("AWS_SESSION_TOKEN")
    key, secret = key or getenv("AWS_ACCESS_KEY_ID"), secret or getenv("AWS_SECRET_ACCESS_KEY")
    return _plain(Keys(key or "", secret or "", token or "")) if key or secret else None


def _plain(keys: Keys) -> Keys:
    if not (
        keys.access_key and keys.secret_key and all(each.isascii() and each.isprintable() for each in keys)
    ):
        raise UsageError(f"an access key and its secret go together, as plain text; {KEYS_ADVICE}")
    return keys


def _is_recent(moment: float) -> bool:
    return time.monotonic() < moment + _RECHECK_S


def _version(path: str) -> tuple[str, int] | None:
    path = os.path.expanduser(path)
    with contextlib.suppress(OSError):
        return path, Path(path).stat().st_mtime_ns
    return None


def _is_on_ec2() -> bool:
    for path, mark in _EC2_MARKS.items():
        with contextlib.suppress(OSError):
            if Path(path).read_text().lower().startswith(mark):
                return True
    return False
