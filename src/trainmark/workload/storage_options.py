"""The keys under `storage.storage_options`, which say how to reach an object store."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from trainmark.core.fields import Bytes, Choice, Count, Flag, Maybe, Section

MIN_PART_MIB, MAX_PART_MIB = 5, 5120


def _joined(value: object) -> object:
    return ",".join(value) if isinstance(value, list) and all(isinstance(x, str) for x in value) else value


def _off_as_word(value: object) -> object:
    """YAML reads a bare `off` as false."""
    return "off" if value is False else value


def _allowed_by_s3(part_bytes: int) -> int:
    if not MIN_PART_MIB << 20 <= part_bytes <= MAX_PART_MIB << 20:
        raise ValueError("must be from 5MiB to 5GiB")
    return part_bytes


class StorageOptions(Section):
    endpoint_url: Annotated[Maybe[str], BeforeValidator(_joined)] = None
    """The S3 endpoint, or several separated by commas; by default AWS_ENDPOINT_URL, or else AWS itself"""
    access_key_id: Maybe[str] = None
    """By default AWS_ACCESS_KEY_ID"""
    secret_access_key: Maybe[str] = None
    """By default AWS_SECRET_ACCESS_KEY"""
    region: Maybe[str] = None
    """By default AWS_REGION, the profile's, or else us-east-1"""
    secure: Maybe[Flag] = None
    """Whether an endpoint that is given as HOST:PORT uses HTTPS"""
    s3_profile: Maybe[str] = None
    """The AWS profile that has the credentials and settings; by default AWS_PROFILE"""
    s3_anonymous: Flag = False
    """Send requests without a signature, even if there are credentials"""
    s3_force_path_style: Flag = False
    """On AWS, keep the bucket out of the host name"""
    s3_addressing_style: Choice[Literal["auto", "path", "virtual"]] = "auto"
    """Put the bucket in the path or in the host name; auto is the profile's, or else virtual only on AWS"""
    s3_max_attempts: Annotated[Count, Field(le=100)] = 5
    """Attempts for each request. Unless it is given, a throttled request is retried until the timeout"""
    s3_part_size: Maybe[Annotated[Bytes, AfterValidator(_allowed_by_s3)]] = None
    """The size of an upload's parts; by default S3DLIO_MULTIPART_PART_SIZE_MB, or else 16 MiB"""
    s3_checksum: Annotated[Choice[Literal["auto", "crc32", "md5", "off"]], BeforeValidator(_off_as_word)] = (
        "auto"
    )
    """The checksum of uploads; auto adds MD5 until the server confirms CRC32, and off checks no download"""

    @model_validator(mode="after")
    def _one_style(self) -> Self:
        if self.s3_force_path_style and self.s3_addressing_style == "virtual":
            raise ValueError("s3_force_path_style contradicts s3_addressing_style=virtual")
        return self
