"""Files by digest, uploaded ahead of the jobs that name them."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response

from tensorkiln.contract.job import Blob
from tensorkiln.contract.problem import KilnError
from tensorkiln_service.routes.context import BINARY_BODY, DigestPath, Project, Stores
from tensorkiln_service.uploads import receive_blob, receive_unnamed_blob

router = APIRouter(prefix="/v1/blobs", tags=["blobs"])


@router.put(
    "/{digest}",
    status_code=201,
    responses={200: {"model": Blob, "description": "It was stored already"}},
    openapi_extra=BINARY_BODY,
)
async def put_blob(
    request: Request, response: Response, service: Stores, project: Project, digest: DigestPath
) -> Blob:
    size, is_new = await receive_blob(service, request, project, digest)
    response.status_code = 201 if is_new else 200
    return Blob(digest=digest, size=size)


@router.post("", status_code=201, openapi_extra=BINARY_BODY)
async def post_blob(request: Request, service: Stores, project: Project) -> Blob:
    """For a caller that cannot work out the digest first, such as a browser."""
    upload = await receive_unnamed_blob(service, request, project)
    return Blob(digest=upload.digest, size=upload.size)


@router.head("/{digest}", response_class=Response)
def check_blob(service: Stores, project: Project, digest: DigestPath) -> Response:
    """200 if the project has this blob, else 404."""
    size = service.blobs.size(project, digest)
    if size is None:
        raise KilnError("blob_missing", f"No blob {digest}.", "Upload it.", status=404)
    return Response(headers={"Content-Length": str(size)})
