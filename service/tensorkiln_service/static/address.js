// Where the service is. Behind a proxy it may have a path prefix, under which this script came too.

export const BASE = new URL("..", import.meta.url).href.slice(0, -1);

// The address of one of the service's paths, such as /v1/jobs.
export const at = (path) => BASE + path;
