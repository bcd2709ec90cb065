package launcher

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher/host"
)

type talkingVM struct{ host.VM }

func (talkingVM) Output(context.Context) string { return "no quote service" }

func TestTheVMMIsQuotedOnceAndOnlyForAFailure(t *testing.T) {
	const said = "\nthe VMM said: no quote service"
	for cause, more := range map[error]string{
		&wire.Failure{Message: "get a quote"}: said, errGuestSilent: said,
		&wire.Failure{Message: "not yours", Refused: true}: "", context.Canceled: "", nil: "",
	} {
		err := withOutput(t.Context(), talkingVM{}, withOutput(t.Context(), talkingVM{}, cause))
		if !errors.Is(err, cause) || fmt.Sprint(err) != fmt.Sprint(cause)+more {
			t.Errorf("%v became %v", cause, err)
		}
	}
}
