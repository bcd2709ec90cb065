# The same flags give the same agent, and so the same measurement, in any folder.
GO_BUILD = CGO_ENABLED=0 go build -trimpath -buildvcs=false -ldflags='-s -w'

.PHONY: build
build:
	$(GO_BUILD) -o bin/ ./cmd/...
