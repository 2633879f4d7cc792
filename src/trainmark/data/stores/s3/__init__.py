"""Objects under a prefix in a bucket, on S3 or anything that speaks its protocol.

botocore finds and refreshes the credentials, but the requests are our own, because no other client fits:

- obstore and awscrt run on background threads, which a forked child lacks. A rank uses the store and then
  forks its DataLoader's workers, where obstore hangs or crashes. awscrt documents the same.
- botocore's client costs milliseconds of CPU for a request, and needs a thread for each one in flight.
"""

from trainmark.data.stores.s3.store import S3

__all__ = ["S3"]
