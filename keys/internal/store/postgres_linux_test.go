package store

import "testing"

// Nothing is dialled.
func TestADatabaseElsewhereIsAuthenticated(t *testing.T) {
	t.Setenv("PGSSLMODE", "")
	for address, want := range map[string]bool{
		"postgres://u@db.example.com/keys":                 true,
		"postgres://u@/keys?host=192.0.2.1":                true,
		"postgres://u@db.example.com/keys?sslmode=disable": false,
		"postgres://u@127.0.0.1/keys":                      false,
		"postgres://u@/keys?host=/run/postgresql":          false,
	} {
		config, _, err := postgresConfig(address)
		if err != nil {
			t.Fatal(err)
		}
		c := config.ConnConfig
		if got := c.TLSConfig != nil && !c.TLSConfig.InsecureSkipVerify && len(c.Fallbacks) == 0; got != want {
			t.Errorf("%s: authenticated: %v", address, got)
		}
	}
}
