# Sourced by scripts/try-deployment. Keeps podman's store in $WORK, apart from the user's own images.
export CONTAINERS_STORAGE_CONF=$WORK/storage.conf CONTAINERS_CONF=$WORK/containers.conf
cat >"$CONTAINERS_STORAGE_CONF" <<END
[storage]
driver = "overlay"
graphroot = "$WORK/store"
runroot = "$WORK/run"
[storage.options.overlay]
skip_mount_home = "true"
END
cat >"$CONTAINERS_CONF" <<END
[containers]
default_ulimits = []
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
tmp_dir = "$WORK/libpod"
END

# Takes the arguments of `buildah build`. pip has to trust what this host trusts; the mount leaves nothing in the image.
build() {
  local authorities=/etc/ssl/certs/ca-certificates.crt
  buildah build --isolation chroot --network host --layers --format docker -v "$authorities:$authorities:ro" "$@"
}

# Debian 12 with its own Python, slimmed as the published base is. It needs no registry.
make_stand_in_base() {
  podman image exists "$1" && return
  mmdebstrap --quiet --mode=root --variant=apt --include=python3,python3-venv,ca-certificates \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/man/*' \
    --dpkgopt='path-exclude=/usr/share/info/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    bookworm "$WORK/base.tar"
  podman import -q --change 'ENV PATH=/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin' "$WORK/base.tar" "$1"
  rm "$WORK/base.tar"
}

# The process that holds a pod's namespaces.
build_pause_image() {
  mkdir -p "$WORK/pause"
  cp "$(command -v catatonit)" "$WORK/pause/pause"
  printf 'FROM scratch\nCOPY pause /\nUSER 65535\nENTRYPOINT ["/pause", "-P"]\n' >"$WORK/pause/Dockerfile"
  build -q -t "$1" "$WORK/pause"
}
