//! A hub for other machines' `setup`, which serves this one's installs from whichever drives hold them.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderValue, StatusCode};
use axum::response::Response;
use axum::routing::get;
use deltafin_storage::{Installed, InstalledFile, Repo};
use tower_http::services::ServeFile;

use crate::ApiKey;
use crate::access::check_key;
use crate::error::ApiError;

const CHUNK_BYTES: usize = 1 << 20;

struct Mirror {
    /// The folder of the installs, by owner and name.
    models: PathBuf,
    key: Option<ApiKey>,
}

/// Serves until the process ends. Clients send the `key` as their token.
pub fn mirror(listener: std::net::TcpListener, models: PathBuf, key: Option<ApiKey>) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let routes = Router::new().route("/{owner}/{name}/resolve/{revision}/{file}", get(send));
    listener.set_nonblocking(true)?;
    runtime.block_on(async {
        axum::serve(tokio::net::TcpListener::from_std(listener)?, routes.with_state(Arc::new(Mirror { models, key })))
            .await
    })
}

impl Mirror {
    /// The file, and the revision that it is of.
    fn find(&self, [owner, name, revision, file]: [String; 4]) -> Result<(InstalledFile, String), ApiError> {
        let missing = |problem: String| ApiError::new(StatusCode::NOT_FOUND, problem);
        let repo = format!("{owner}/{name}");
        let opened = if Repo::is_id(&repo) { Installed::open(&self.models.join(&repo)) } else { Ok(None) };
        let installed = opened.map_err(|cause| ApiError::internal(cause.to_string()))?;
        let installed = installed.filter(|installed| installed.is_finished() && !installed.streams());
        let installed = installed.ok_or_else(|| missing("this mirror has no such model".into()))?;
        if revision != "main" && revision != installed.revision() {
            return Err(missing(format!("this mirror has only revision {}", installed.revision())));
        }
        if let Some(found) = installed.file(&file) {
            return Ok((found, installed.revision().into()));
        }
        // A 404 would have the client go without a file that the model has.
        if installed.lost_files().contains(&&*file) {
            tracing::warn!(
                "{file} of {repo} is on no drive; connect its drive, or run `deltafin setup --model {repo}`"
            );
            return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "this mirror has lost the file"));
        }
        Err(missing("the model has no such file".into()))
    }
}

async fn send(
    State(mirror): State<Arc<Mirror>>,
    Path(parts): Path<[String; 4]>,
    request: Request,
) -> Result<Response, ApiError> {
    check_key(mirror.key.as_ref(), request.headers())?;
    let failed = |cause: &dyn std::fmt::Display| ApiError::internal(cause.to_string());
    let (file, revision) =
        tokio::task::spawn_blocking(move || mirror.find(parts)).await.map_err(|cause| failed(&cause))??;
    let sent = ServeFile::new(file.path).with_buf_chunk_size(CHUNK_BYTES).try_call(request).await;
    let mut response = sent.map_err(|cause| failed(&cause))?.map(Body::new);
    let described = [("x-repo-commit", Some(revision)), ("etag", file.sha256.map(|hash| format!("\"{hash}\"")))];
    for (name, value) in described {
        match value.and_then(|value| HeaderValue::try_from(value).ok()) {
            Some(value) => response.headers_mut().insert(name, value),
            None => response.headers_mut().remove(name),
        };
    }
    Ok(response)
}
