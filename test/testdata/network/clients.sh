set -e
env | grep -i proxy || echo "no proxy variables"
curl -sSf -w '\n' https://open.test/
curl -sSf -w '\n' -L 'https://open.test/redirect?to=http://plain.test/'
env -i /usr/bin/curl -sSf -w '\n' -d 12345 https://open.test/
curl -sSf -w '\n' -u "user:$GIT_TOKEN" https://api.test/echo/body
node -e 'fetch("https://open.test/").then(r => r.text()).then(console.log)'
node -e '
const session = require("http2").connect("https://open.test")
session.request({":path": "/"}).on("data", d => console.log(`${d}`)).on("end", () => session.close())'

git -c init.defaultBranch=main clone -q https://api.test/git/repo.git
cd repo
git -c user.name=test -c user.email=test@example.com commit -q --allow-empty -m "from the guest"
git push -q origin HEAD
git ls-remote origin | wc -l

psql -h db.test -U test -At -c "select 6 * 7" postgres
