"""The keys under `storage.storage_options`, which say how to reach an object store."""

from typing import Annotated

from pydantic import Field

from trainmark.core.fields import Count, Flag, Maybe, Section


class StorageOptions(Section):
    endpoint_url: Maybe[str] = None
    """The S3 endpoint; by default AWS_ENDPOINT_URL, or else AWS itself"""
    access_key_id: Maybe[str] = None
    """By default AWS_ACCESS_KEY_ID"""
    secret_access_key: Maybe[str] = None
    """By default AWS_SECRET_ACCESS_KEY"""
    region: Maybe[str] = None
    """By default AWS_REGION, or else us-east-1"""
    s3_force_path_style: Flag = False
    """On AWS, keep the bucket out of the host name"""
    s3_max_attempts: Annotated[Count, Field(le=100)] = 5
    """Attempts for each request"""
